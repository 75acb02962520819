site_name: ppl-meta
site_description: Bayesian few-shot classification as Pyro programs
use_directory_urls: false  # so that the site also opens from the disk
hooks: [scripts/site_pages.py]
watch: [ppl_meta, models, guides, examples]

# A page of docs/ that is not listed here appears under "More".
nav:
  - Overview: index.md
  - tutorial.md
  - Models:
      - two-covariance.md
      - method.md
      - variants.md
      - models.md
      - baselines.md
  - Usage:
      - data.md
      - prediction.md
      - calibration.md
      - active-learning.md
      - export.md
      - diagnostics.md
      - runs.md
      - reference.md
  - Measurements:
      - experiments.md
      - benchmarks.md
  - architecture.md

extra:
  generator: false
  # Every name in the `__all__` of ppl_meta/api.py and of these modules is in the API reference.
  api_modules:
    ppl_meta.diagnostics: Diagnostics
    ppl_meta.sklearn: scikit-learn
    ppl_meta.studies: Studies
    ppl_meta.studies.sweeps: Sweeps
    ppl_meta.testing: Testing
  # The page of a name in api.py is that of the longest prefix of the path where it is defined.
  api_pages:
    ppl_meta.training: Training and runs
    ppl_meta.demo: Training and runs
    ppl_meta.evaluation: Evaluation and prediction
    ppl_meta.calibration: Evaluation and prediction
    ppl_meta.training.serialization.posterior_file: Evaluation and prediction
    ppl_meta.learners.base.posterior: Evaluation and prediction
    ppl_meta.data: Data sets
    ppl_meta.structures.episode: Data sets
    ppl_meta.learners: Learners
    ppl_meta.learners.baselines: Baselines
    ppl_meta.models: Models and priors
    ppl_meta.structures.gaussians: Models and priors
    ppl_meta.guides: Guides
    ppl_meta.models.abpml.HarmonicGuide: Guides
    ppl_meta.models.two_covariance.TwoCovarianceGuide: Guides
    ppl_meta.models.encoders: Encoders and embeddings
    ppl_meta.models.embedding: Encoders and embeddings
    ppl_meta.models.whitening: Encoders and embeddings
    ppl_meta.inference: Inner loop and objectives
    ppl_meta.models.hyperpriors: Inner loop and objectives
    ppl_meta: Errors and other names

theme:
  name: material
  font: false  # web fonts would come from the network
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [site.css]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # GitHub's anchors, so that one link serves in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
