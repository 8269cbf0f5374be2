"""tokenize"""

import hashlib
import weakref

import numpy as np

from feedline._core.utf8 import decode_texts
from feedline.errors import ArgumentError, StateError
from feedline_server.data.listing.listing import Listing
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import Batch, SampleError
from feedline_server.graph.declaration import Arg, HostOperator, Input, Needs, Output, operator
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.text.encoder import Encoder
from feedline_server.ops.text.tokenizer_file import list_tokenizer

# The bytes of text in one call. Before 1.0 the library keeps some 100 bytes for each token until it returns.
_RUN_BYTES = 1 << 18
# A large vocabulary takes a second and hundreds of MB to load, and a version that takes inputs has many programs.
_encoders = weakref.WeakValueDictionary[tuple[object, ...], Encoder]()


@operator("tokenize")
class Tokenize(HostOperator):
    """Turn text into token ids of one length, with a Hugging Face tokenizer. DALI has no such operator.

    It needs the extra `tokenizers`. The tokenizer's file is part of the version. docs/guides/text.md has the details.
    """

    text = Input("Each sample's text in UTF-8, as uint8.", host_needs=Needs.DATA)
    ids = Output("The ids, truncated and padded to `max_length`, as int64.")
    mask = Output("1 for a token and 0 for padding, as int64.")

    tokenizer: str = Arg("str", "A `tokenizer.json` under the data roots, or its folder.", required=True)
    max_length: int = Arg(
        "int", "How many ids each text gets, with its special tokens.", required=True, minimum=1, maximum=1 << 20
    )
    add_special_tokens: bool = Arg("bool", "Add those that the tokenizer puts around a text, such as `[CLS]`.", True)
    pad_id: int | None = Arg(
        "int", "The id to pad with. The default is the tokenizer's, or else 0.", minimum=-(2**31), maximum=2**32 - 1
    )
    padding_side: str | None = Arg(
        "str", "Where the padding goes. The default is the tokenizer's, or else right.", choices=["left", "right"]
    )

    listing: Listing

    def infer(self, text: Spec) -> tuple[Spec, Spec]:
        if text.dtype != np.uint8 or text.ndim != 1:
            raise ArgumentError(
                f"needs the bytes of text (uint8, one axis), but got {text.dtype} of shape {list(text.shape)}. "
                "A table gives them for its 'text_columns', and not for its 'label_columns'."
            )
        return self._spec, self._spec

    @property
    def _spec(self) -> Spec:
        return Spec(np.dtype(np.int64), (self.max_length,))

    def list_file(self, roots: Roots) -> Listing:
        """Once for each version. Arguments that do not fit the file are refused here, before any data is listed."""
        self.learn(list_tokenizer(roots, self.tokenizer, self.pad_id, self.padding_side))
        self.attach()
        return self.listing

    def learn(self, listing: Listing) -> None:
        """The control plane does this too, and need not have the library."""
        if "tokenizer" not in listing.columns or not {"pad_id", "padding_side", "truncation_side"} <= {*listing.facts}:
            raise StateError("the snapshot lacks this tokenizer. Register the pipeline again.")
        self.listing = listing

    def attach(self) -> None:
        text = self.listing.columns["tokenizer"].tobytes()
        settings = self.max_length, self.add_special_tokens, self.listing.facts["truncation_side"] == "left"
        key = hashlib.sha256(text).digest(), *settings
        self._encoder = _encoders[key] = _encoders.get(key) or Encoder(text.decode(), self.tokenizer, *settings)

    def compute(self, batch: Batch, text: Ragged) -> tuple[Ragged, Ragged]:
        extents = Extents.of(self._spec, np.full((len(text), 1), self.max_length))
        results = batch.room_for(extents), batch.room_for(extents)
        ids, mask = (one.data.reshape(len(text), self.max_length) for one in results)
        places = np.arange(self.max_length)[:: -1 if self.listing.facts["padding_side"] == "left" else 1]

        def encode(rows: slice) -> None:
            tokens, counts = self._encoder.encode(_decoded(text.part(rows).spread()))
            mask[rows] = is_token = places < counts[:, None]
            ids[rows] = self.listing.facts["pad_id"]
            ids[rows][is_token] = tokens

        batch.in_parallel(encode, text.counts, _RUN_BYTES)
        return results


def _decoded(text: Ragged) -> list[str]:
    texts, faults = decode_texts(text.data.tobytes(), text.counts)
    for row, fault in faults.items():
        raise SampleError(row, f"its text {fault}")
    return texts
