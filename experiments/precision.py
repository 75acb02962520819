"""ABPML trained with bfloat16 convolutions, beside float32. Both are tested in float32."""

from ppl_meta.studies import Experiment, Row, with_control

ROWS = [
    Row(precision, "abpml", dataset, settings={"precision": precision})
    for dataset in ("omniglot", "mini-imagenet")
    for precision in ("float32", "bfloat16")
]
EXPERIMENT = Experiment("precision", __doc__, with_control(ROWS), "float32")

if __name__ == "__main__":
    EXPERIMENT.main()
