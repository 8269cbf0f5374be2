"""decoders.audio"""

import numpy as np

from feedline_server.graph.context import Batch, PerSample
from feedline_server.graph.declaration import Arg, HostOperator, Input, Needs, Output, operator
from feedline_server.graph.document import blaming
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.audio.decoding.headers import CHANNELS, FLOAT_WAV, FRAMES, KIND, RATE, read_headers
from feedline_server.ops.audio.decoding.on_cpu import Sounds, decode_sounds
from feedline_server.ops.audio.preemphasis import PreemphasisFilter
from feedline_server.ops.audio.signals import VALUES_A_RUN, mono_lengths
from feedline_server.ops.audio.sinc import ANTIALIAS, QUALITY, filters_for
from feedline_server.ops.decoders.pictures import require_files

# Of a sample on its way, as floats: decoded, padded and resampled.
_COPIES = 3
# The values of a plain WAV file that are converted in the time that it takes to decode or resample one.
_COPIED_FOR_ONE_DECODED = 16


class SoundDecoding(HostOperator):
    """An operator whose first output is decoded sound."""

    needs_consumers = True

    downmix: bool
    dtype: np.dtype
    quality: float
    antialias: bool

    @property
    def signals(self) -> Spec:
        return Spec(self.dtype, (None,) if self.downmix else (None, None))

    def decode(
        self, batch: Batch, files: Ragged, headers: np.ndarray, asked: np.ndarray, firsts: np.ndarray
    ) -> tuple[Ragged, Ragged]:
        """The signals and their rates. Each has its header's number of frames, from one of `firsts` on."""
        rates = np.where(asked > 0, asked, headers[:, RATE])
        steps = headers[:, RATE] / rates
        frames = np.where(steps == 1, headers[:, FRAMES], np.ceil(headers[:, FRAMES] * rates / headers[:, RATE]))
        shapes = frames[:, None] if self.downmix else np.stack([frames, headers[:, CHANNELS]], axis=1)
        # That filter takes any axes as one, and only here is it known that the second holds channels.
        for op in self.consumers[0]:
            if isinstance(op, PreemphasisFilter) and op.node.inputs[0] == self.node.outputs[0]:
                with blaming(op.node.label):
                    mono_lengths(shapes)
        out = batch.room_for(Extents.of(Spec(self.dtype, ()), shapes))
        counts = np.maximum(headers[:, FRAMES] * headers[:, CHANNELS], out.counts)
        batch.claim(_COPIES * 4 * int(counts.max()))
        sounds = Sounds(headers, firsts, steps, filters_for(self.quality, self.antialias))
        work = np.where((headers[:, KIND] <= FLOAT_WAV) & (steps == 1), counts // _COPIED_FOR_ONE_DECODED, counts)
        batch.in_parallel(lambda run: decode_sounds(sounds[run], files.part(run), out.part(run)), work, VALUES_A_RUN)
        return out, Ragged.from_dense(rates.astype(np.float32))


@operator("decoders.audio")
class DecodeAudio(SoundDecoding):
    """Decode WAV, FLAC, Ogg (Vorbis or Opus), MP3, AIFF, W64, NIST SPHERE, CAF, AU and libsndfile's other formats.

    The format is told by the content, not the name. An MP3 file gives all its frames, even without a header that counts
    them. A file that is damaged, cut short or without sound is a bad sample. So is one that libsndfile cannot decode,
    such as M4A, AAC, WMA, WebM, AMR or SPHERE coded with Shorten, and the message names its format. A GPU worker
    decodes on CPU threads too.
    """

    role = "decoder"

    encoded = Input("The bytes of sound files.", host_needs=Needs.DATA)
    audio = Output("The signals, in the shape [time, channels], or [time] with `downmix`.")
    rate = Output("Their rates in Hz, as float32 scalars.")

    sample_rate: PerSample = Arg(
        "float",
        "The rate to resample to, as `audio_resample` does. 0 keeps the file's.",
        0.0,
        per_sample=True,
        minimum=0,
    )
    downmix: bool = Arg("bool", "Give the mean of the channels.", False)
    dtype: np.dtype = Arg(
        "dtype",
        "The values' type. They are scaled to its range, which is -1 to 1 for float32.",
        "float32",
        choices=["float32", "int16", "int32"],
    )
    quality: float = QUALITY
    antialias: bool = ANTIALIAS

    def infer(self, source: Spec) -> tuple[Spec, Spec]:
        require_files(source)
        return self.signals, Spec(np.dtype(np.float32), ())

    def compute(self, batch: Batch, files: Ragged) -> tuple[Ragged, Ragged]:
        firsts = np.zeros(len(files), np.int64)
        return self.decode(batch, files, read_headers(files), self.sample_rate.values(batch), firsts)
