"""Choose which examples to label, and export the result. This needs the onnx and sklearn extras."""

import json
from pathlib import Path

import onnxruntime
from sklearn.datasets import load_digits

import ppl_meta as pm


def main(model_path: str | Path = "digits.onnx") -> None:
    features, labels = load_digits(return_X_y=True)
    pool, pool_labels, queries = features[10:1000], labels[10:1000], features[1000:].astype("float32")
    posterior = pm.EmpiricalBayes(pm.Features()).adapt(features[:10], labels[:10])  # one of each digit

    for _ in range(3):
        indices = pm.suggest_labels(posterior, pool, count=10)
        posterior = posterior.update(pool[indices], pool_labels[indices])  # in practice, ask for these labels

    pm.export_onnx(posterior, model_path)

    session = onnxruntime.InferenceSession(model_path)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    probabilities = session.run(["probabilities"], {"features": queries})[0]
    predictions = [classes[index] for index in probabilities.argmax(1)]

    print(f"accuracy {(predictions == labels[1000:]).mean():.3f}")


if __name__ == "__main__":
    main()
