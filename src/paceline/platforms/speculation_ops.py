"""The part of `Ops` that only platforms with `Feature.SPECULATION` implement.

Those also honour `RowTables.offsets`. Where a number of sequences is given, they are the
leading lines of `tables.schedule`, and none of them is padding.
"""

from paceline.platforms.tensors import (
    AttentionLayer,
    Batch,
    BatchShape,
    LayerCache,
    LinearWeight,
    RowTables,
    Tensor,
)


class SpeculationOps:
    def following_tokens(self, tables: RowTables, shape: BatchShape) -> Tensor:
        """int32 [T]: for each token that the step has gathered, the next in its row; else 0.

        It can be recorded in a graph.
        """
        raise NotImplementedError

    def copy_columns(self, buffer: Tensor, x: Tensor, start: int = 0) -> None:
        """Copy activations into the leading rows of a larger matrix, from column `start`.

        It can be recorded in a graph, and carries activations from one graph to another.
        """
        raise NotImplementedError

    def store_keys(
        self, kv: Tensor, layer: AttentionLayer, cache: LayerCache, batch: Batch
    ) -> None:
        """What `attention` does to the cache, for a layer whose spec has no query heads.

        `kv` may be overwritten. It can be recorded in a graph, and `batch` needs no specs.
        """
        raise NotImplementedError

    def add_logits(self, logits: Tensor, x: Tensor, weight: LinearWeight) -> Tensor:
        """logits + x @ weight.T, in float32 and perhaps in place."""
        raise NotImplementedError

    def spread_logits(self, logits: Tensor, sources: Tensor) -> Tensor:
        """Logits whose column v is column `sources[v]` of these, or minus infinity for -1."""
        raise NotImplementedError

    def seek(self, tables: RowTables, computed: Tensor, num_seqs: int) -> None:
        """Set each sequence's `tables.computed` to its row of `computed`, plus its offset."""
        raise NotImplementedError

    def accept_drafts(
        self, drawn: Tensor, drafted: Tensor, tables: RowTables, num_seqs: int
    ) -> Tensor:
        """Move each sequence's `computed` back by the number of its drafts that fail.

        A sequence has COUNT elements of int32 `drawn` from START, and all but the last have a
        draft in `drafted`. A draft holds if those before it do, it equals what was drawn, and
        the next draw is not -1. Returns int32 [S]: the index of each one's last draw that counts.
        """
        raise NotImplementedError

    def look_up(
        self, tables: RowTables, num_seqs: int, shortest: int, longest: int, length: int
    ) -> Tensor:
        """Draft what followed an earlier occurrence of the tokens that end at position `computed`.

        The longest match of up to `longest` tokens wins, and then the latest. A copy that reaches
        the sequence's end repeats itself. With no match of `shortest`, the drafts are zeros.
        They are stored after that position, as far as the table goes, unless it is below
        KNOWN_LEN. Returns int32 [S, 1 + length]: whether there was a match, then the drafts.
        """
        raise NotImplementedError
