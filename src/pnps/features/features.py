"""The one container for the features of a batch of images."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

type FeatureLoader = Callable[[Tensor], Tensor]
"""Maps (b,) row indices to one feature of those rows."""


class Features(Mapping[str, Tensor]):
    """An immutable mapping from feature names to tensors whose first dimension is the image.

    An encoder returns bare names: `embedding` (n, d), `layers` (n, taps, width), `patches`
    (n, M, d) and `logits` (n, C). A detector prefixes the encoder's name, as in
    `backbone.embedding`. A lazy feature has a loader in place of a tensor, and is read only when
    it is indexed, so call `select_rows` first.
    """

    def __init__(
        self, columns: Mapping[str, Tensor | FeatureLoader], image_count: int | None = None
    ) -> None:
        """`image_count` is required only where no column is a tensor."""
        self._columns = dict(columns)
        lengths = (len(column) for column in columns.values() if isinstance(column, Tensor))
        self.image_count = next(lengths, 0) if image_count is None else image_count

    def __getitem__(self, name: str) -> Tensor:
        column = self._columns[name]
        return column if isinstance(column, Tensor) else column(torch.arange(self.image_count))

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __or__(self, other: Mapping[str, Tensor | FeatureLoader]) -> Features:
        columns = other._columns if isinstance(other, Features) else other
        return Features({**self._columns, **columns}, self.image_count)

    def is_lazy(self, name: str) -> bool:
        """Return whether the feature `name` has a loader in place of a tensor."""
        return not isinstance(self._columns[name], Tensor)

    def select_rows(self, rows: Tensor) -> Features:
        """Return the images at `rows`, which holds indices or a mask. Lazy features stay lazy."""
        indices = torch.arange(self.image_count)[rows]
        return Features(
            {
                name: column[indices]
                if isinstance(column, Tensor)
                else partial(_load_selected_rows, column, indices)
                for name, column in self._columns.items()
            },
            len(indices),
        )

    def select_names(self, names: Iterable[str]) -> Features:
        """Return only the features in `names`. Lazy features stay lazy."""
        return Features({name: self._columns[name] for name in names}, self.image_count)

    def iterate_batches(self, batch_size: int, device: str = "cpu") -> Iterator[Features]:
        """Yield consecutive batches, loaded on `device`, with float16 features in float32."""
        for start in range(0, self.image_count, batch_size):
            batch = self.select_rows(torch.arange(start, min(start + batch_size, self.image_count)))
            tensors = {
                name: tensor.to(device, torch.promote_types(tensor.dtype, torch.float32))
                for name, tensor in batch.items()
            }
            yield Features(tensors, batch.image_count)

    @classmethod
    def concatenate(cls, parts: Sequence[Features]) -> Features:
        """Join `parts` along the image dimension, keeping the features that all of them have."""
        parts = [part for part in parts if part.image_count] or parts[:1]
        columns: dict[str, Tensor | FeatureLoader] = {
            name: partial(_load_concatenated_rows, parts, name)
            if any(part.is_lazy(name) for part in parts)
            else torch.cat([part[name] for part in parts])
            for name in (parts[0] if parts else ())
            if all(name in part for part in parts)
        }
        return cls(columns, sum(part.image_count for part in parts))


def _load_selected_rows(loader: FeatureLoader, indices: Tensor, rows: Tensor) -> Tensor:
    return loader(indices[rows])


def _load_concatenated_rows(parts: Sequence[Features], name: str, rows: Tensor) -> Tensor:
    tensors, positions, start = [], [], 0
    for part in parts:
        inside = (rows >= start) & (rows < start + part.image_count)
        if inside.any():
            tensors.append(part.select_names([name]).select_rows(rows[inside] - start)[name])
            positions.append(inside.nonzero()[:, 0])
        start += part.image_count
    return torch.cat(tensors)[torch.cat(positions).argsort()]
