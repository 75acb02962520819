"""The base class of configurable components, and the validation of their settings."""
