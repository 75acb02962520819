"""Imputation of extreme values in the feature vectors that `adapt`, `update` and `predict` receive."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ppl_meta.data.imputation import TableNames, impute_table
from ppl_meta.data.inputs import Inputs, concatenate_batches
from ppl_meta.structures.episode import InputKind, SupportImages

_PADDING_INDEX = -1


def impute_support(inputs: Inputs, indices: Tensor) -> Inputs:
    """Return `inputs` with extreme values imputed, given class `indices` `[image]` or `[task, image]`."""
    if not inputs.image_shape.is_feature_vector:
        return inputs
    vectors = concatenate_batches(inputs.chunks)
    labels = indices.cpu().numpy().reshape(vectors.shape[:2])
    tables, imputed = _convert_to_numpy(vectors), vectors
    for task, names in enumerate(_iter_table_names(inputs, "the support set")):
        rows: slice | np.ndarray = slice(None)
        if (labels[task] == _PADDING_INDEX).any():
            rows = np.flatnonzero(labels[task] != _PADDING_INDEX)
            names = names._replace(
                rows=[row if names.rows is None else names.rows[row] for row in rows.tolist()]
            )
        values, mask = impute_table(tables[task, rows], names, labels[task, rows])
        if mask is not None:
            imputed = vectors.clone() if imputed is vectors else imputed
            imputed[task, rows, :, 0, 0] = torch.from_numpy(values).to(vectors)
    return inputs._replace(chunks=[imputed])


def impute_updated_support(examples: Tensor, indices: Tensor, inputs: Inputs) -> Tensor:
    """Apply `impute_support` to `examples` `[image, ...]`: the existing support set followed by `inputs`."""
    if InputKind.from_batch(examples[None]) is not InputKind.VECTORS:
        return examples
    new_count = inputs.batch_shape[0]
    old_rows = [f"{row} of the earlier examples" for row in range(len(examples) - new_count)]
    new_rows = range(new_count) if inputs.row_names is None else inputs.row_names
    combined = inputs._replace(chunks=[examples[None]], row_names=[*old_rows, *new_rows])
    return concatenate_batches(impute_support(combined, indices).chunks)[0]


def impute_queries(inputs: Inputs, support: SupportImages | None) -> tuple[Inputs, Tensor | None]:
    """Return `inputs` imputed from `support`, and a mask `[task, image]` of the imputed rows, or None."""
    if support is None or support.kind is not InputKind.VECTORS:
        return inputs, None
    vectors, imputed_rows = concatenate_batches(inputs.chunks), None
    tables, references = _convert_to_numpy(vectors), _convert_to_numpy(support.images)
    for task, names in enumerate(_iter_table_names(inputs, "the queries")):
        rows = slice(None) if support.valid_mask is None else support.valid_mask[task].cpu().numpy()
        values, mask = impute_table(tables[task], names, reference=references[task, rows])
        if mask is not None:
            if imputed_rows is None:
                vectors, imputed_rows = vectors.clone(), torch.zeros(vectors.shape[:2], dtype=torch.bool)
            vectors[task, :, :, 0, 0] = torch.from_numpy(values).to(vectors)
            imputed_rows[task] = torch.from_numpy(mask.any(1))
    return inputs._replace(chunks=[vectors]), imputed_rows


def mark_imputed_rows_novel(novelty: Tensor, imputed_rows: Tensor | None) -> Tensor:
    """Set the probability `novelty` to 1 at `imputed_rows`, whose original values were outliers."""
    if imputed_rows is None:
        return novelty
    return novelty.masked_fill(imputed_rows.to(novelty.device).view_as(novelty), 1)


def _convert_to_numpy(vectors: Tensor) -> np.ndarray:
    """Convert `vectors` `[task, row, feature, 1, 1]` to an array `[task, row, feature]`."""
    tables = vectors.detach().flatten(2).cpu()
    return (tables if tables.dtype == torch.float64 else tables.float()).numpy()


def _iter_table_names(inputs: Inputs, description: str) -> Iterator[TableNames]:
    if len(inputs.batch_shape) == 1:
        yield TableNames(description, inputs.feature_names, inputs.row_names)
    else:
        for task in range(inputs.batch_shape[0]):
            yield TableNames(f"{description} of task {task}", inputs.feature_names)
