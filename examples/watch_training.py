"""Receive each metrics record during training."""

import ppl_meta as pm


def print_validation(record):
    if "val_accuracy" in record:
        print(f"update {record['iteration']}: validation accuracy {record['val_accuracy']:.1%}")


def main(iterations=300, episodes=200):
    settings = {"iterations": iterations, "validation_episodes": episodes}
    pm.train_method("protonet", "glyphs", settings=settings, callback=print_validation)


if __name__ == "__main__":
    main()
