"""`tokenize`: texts into token ids."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipes._core.graph import inputs
from datapipes._core.item_stage import ItemStage
from datapipes._core.skips import OnError
from datapipes._core.traits import Kind, Traits
from datapipes._errors.errors import never_skipped
from datapipes._stages.tokens.examples import TOKENS, as_integers
from datapipes._stages.transform.mapping import check_output_col, with_result
from datapipes._torch_shim import IterPipe


class TextTokenizer(ItemStage[Any]):
    """Turn each text, or the one in `input_col`, into its token ids, as an int64 array.

    `tokenizer` is one of the packages tokenizers or transformers, or any object whose `encode(text)` gives
    the ids. They are those that `encode` gives, with its special tokens and its truncation but without
    padding, and come by the quickest call that the tokenizer has. They take the text's place, or go to
    `output_col`, and a packer after this stage finds them there. A batch is tokenized sample by sample.
    `on_error` is as in `Mapper`.

    >>> class Bytes:
    ...     def encode(self, text):
    ...         return list(text.encode())
    >>> list(TextTokenizer([{"text": "ab"}], Bytes(), "text"))
    [{'text': array([97, 98])}]
    """

    _stage_name = "tokenize"
    _traits = Traits(Kind.ITEM)
    _each = True

    def __init__(
        self,
        datapipe: Any,
        tokenizer: Any,
        input_col: Any = None,
        output_col: Any = None,
        *,
        on_error: OnError = "raise",
    ) -> None:
        super().__init__(datapipe, on_error=on_error)
        if not hasattr(tokenizer, "encode") and hasattr(tokenizer, "compile"):  # tokenizers 1.0
            tokenizer = tokenizer.compile()
        if isinstance(tokenizer, str | type) or not callable(getattr(tokenizer, "encode", None)):
            raise TypeError(
                f"tokenizer must have a method encode(text), got {tokenizer!r:.100}. Load one first, as with "
                "Tokenizer.from_pretrained(name), or apply a function with map()."
            )
        if isinstance(input_col, list | tuple):
            raise ValueError(f"input_col must name one column, got {input_col!r}. Tokenize each by itself.")
        self.tokenizer, self.input_col = tokenizer, input_col
        self.output_col = check_output_col(input_col, output_col)
        compiled = getattr(sys.modules.get("tokenizers"), "CompiledTokenizer", ())
        self._encode = _as_array if isinstance(tokenizer, compiled) else _as_list

    def _detail(self) -> str:
        return "" if self.input_col is None else repr(self.input_col)

    def process(self, item: Any) -> Any:
        column = self.input_col
        try:
            text = item if column is None else item[column]
        except (LookupError, TypeError):
            raise never_skipped(KeyError(f"input_col={column!r} is no column of {item!r:.200}.")) from None
        if not isinstance(text, str):
            fix = " Name its column with input_col=." if column is None else ""
            error = TypeError(f"tokenize() needs a text, got {text!r:.100}.{fix}")
            raise error if text is None else never_skipped(error)  # a missing text is a fault of the data
        return with_result(item, self._encode(self.tokenizer, text), column, self.output_col)


def _as_array(tokenizer: Any, text: str) -> NDArray[Any]:
    """From 1.0 on, tokenizers need not make an object of each id."""
    return np.from_dlpack(tokenizer.encode(text, padding=None).ids_dlpack)


def _as_list(tokenizer: Any, text: str) -> NDArray[Any]:
    """Before 1.0, tokenizers spends a fifth of `encode` on finding where each token is in the text."""
    fast = hasattr(type(tokenizer), "encode_batch_fast")
    result = tokenizer.encode_batch_fast([text])[0] if fast else tokenizer.encode(text)
    ids = as_integers(getattr(result, "ids", result), "tokenize()").astype(np.int64)
    pads = hasattr(result, "attention_mask") and getattr(tokenizer, "padding", True)
    return ids[np.array(result.attention_mask, bool)] if pads else ids


def ids_column(pipe: IterPipe) -> Any:
    """The field in which a packer of `pipe` looks for the ids of a dict that has no `input_ids`."""
    while len(found := inputs(pipe)) == 1:
        if isinstance(pipe, TextTokenizer) and pipe.input_col is not None:
            return pipe.input_col if pipe.output_col is None else pipe.output_col
        (pipe,) = found
    return TOKENS
