"""The one module that imports PyAV, and the limits within which FFmpeg works."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

from feedline.errors import ArgumentError
from feedline_server.data.formats.video.index import Track
from feedline_server.data.formats.video.mp4 import is_mp4
from feedline_server.data.storage.progress import advance
from feedline_server.graph.hangs import renew_limit

MOST_PIXELS = 8192 * 8192
MOST_FRAMES = 1 << 22
# A decoder's options for when the pixels are not needed.
ONLY_HEADERS = {"skip_loop_filter": "all", "skip_idct": "all"}

EXTENSIONS = ["mp4", "m4v", "mov", "3gp", "mkv", "webm", "avi", "flv", "ivf", "ts", "mts", "m2ts", "mpg", "mpeg", "wmv"]

# None of these follows a name in the file, as playlists do. MP4's data references are off by default.
_FORMATS = "mov,matroska,avi,flv,ivf,mpegts,mpeg,asf"
_CODECS = "h264 hevc vp8 vp9 av1 mpeg4 mjpeg prores ffv1 mpeg1video mpeg2video msmpeg4v2 msmpeg4v3 h263 flv1 wmv2"
# Not every container can mark a stream as cover art.
_COVERS = ("mjpeg", "png")
# With no decoder allowed, opening decodes nothing: not the sound, and no frame that is beyond the limit.
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none", "codec_whitelist": "none", "fpsprobesize": "0"}


class VideoError(Exception):
    """The file is a bad sample. The message does not name it."""


def require_av() -> Any:
    try:
        import av
    except ImportError:
        raise ArgumentError("video needs PyAV where it is read: pip install 'feedline[video]'.") from None
    return av


@contextlib.contextmanager
def opened(file: IO[bytes], only_tables: bool = False, unedited: bool = False) -> Iterator[Any]:
    """The file's first video stream. FFmpeg's errors become VideoError, and the file's own pass as they are.

    With `only_tables` it reads little ahead, and says of a packet only what the container does. `unedited` ignores
    an edit list.
    """
    av = require_av()
    try:
        # Some formats show their streams only in their packets, so the few bytes that are quickest may not do.
        options = _OPTIONS | ({"probesize": "32"} if is_mp4(file) else {})
        options |= {"fflags": "+noparse+nofillin"} if only_tables else {}
        options |= {"ignore_editlist": "1"} if unedited else {}
        ahead = 1 << (12 if only_tables else 18)
        file.seek(0)
        container = av.open(file, "r", container_options=options, metadata_errors="ignore", buffer_size=ahead)
    except av.FFmpegError:
        raise VideoError(
            "the file is damaged, cut short, or not a video in MP4, MOV, MKV, WebM, AVI, FLV, IVF, MPEG or WMV."
        ) from None
    with container, as_damage():
        videos = [one for one in container.streams.video if not one.disposition & av.stream.Disposition.attached_pic]
        if not videos:
            raise VideoError("the file has no video stream.")
        stream = min(videos, key=lambda one: _codec_of(one) in _COVERS)
        if (codec := _codec_of(stream)) not in _CODECS.split():
            raise VideoError(f"its codec ({codec}) is not read. Convert it, as with `ffmpeg -i FILE out.mp4`.")
        for other in container.streams:
            if other is not stream:
                other.discard = av.stream.Discard.all
        yield stream


def _codec_of(stream: Any) -> str:
    return stream.codec_context.codec.canonical_name if stream.codec_context else "unknown"


@contextlib.contextmanager
def as_damage() -> Iterator[None]:
    try:
        yield
    except require_av().FFmpegError as error:
        raise VideoError(f"the video is damaged: {error.strerror}.") from None


def packets_of(stream: Any) -> Iterator[Any]:
    return (packet for packet in stream.container.demux(stream) if packet.size)


def packet_of(data: Any, number: int) -> Any:
    """A copy, with the padding that decoders read into. Its frame will have `number` as its `pts`."""
    packet = require_av().Packet(len(data))
    packet.update(data)
    packet.pts = number
    return packet


def decoder_for(track: Track, **options: str) -> Any:
    """It works on the calling thread alone, and reports all the damage that it notices."""
    av = require_av()
    decoder = av.CodecContext.create("libdav1d" if track.codec == "av1" else track.codec, "r")
    decoder.thread_count = 1
    decoder.extradata = track.extradata or None
    decoder.width, decoder.height = track.width, track.height
    decoder.reorder_depth, decoder.colorspace, decoder.color_range = track.reorder_depth, track.matrix, track.range
    if track.tag:
        decoder.codec_tag = track.tag
    # H.264's marks a frame that it has patched up, and "explode" would also fail at the start of a sound open GOP.
    strictness = {} if track.codec == "h264" else {"err_detect": "crccheck+explode"}
    # Frames are coded and stored with margins.
    decoder.options = {"max_pixels": str((track.width + 256) * (track.height + 256)), **strictness, **options}
    return decoder


def shown_order(track: Track, packets: Iterable[tuple[Any, int]]) -> list[Any]:
    """Decodes packets that each come with a number, and gives the number behind each frame, or None."""
    decoder, order = decoder_for(track, **ONLY_HEADERS), []
    for packet, number in packets:
        order += [frame.pts for frame in decoder.decode(packet_of(bytes(packet), number))]
        advance()
        renew_limit()
    return order + [frame.pts for frame in decoder.decode(None)]
