"""Writes tiny videos of every kind, and decodes them plainly. PyAV is imported only when one is asked for."""

import functools
import io
import os
import platform
from fractions import Fraction

import numpy as np

from feedline_server.data.formats.video.clips import Clip

_X264 = "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"
_X265 = "log-level=none:pools=none:frame-threads=1:keyint=12:min-keyint=12:scenecut=0:b-adapt=0:bframes=3"
H264 = {"codec": "libx264", "options": {"x264-params": _X264}}
OPEN_H264 = {"codec": "libx264", "options": {"x264-params": _X264 + ":open-gop=1:keyint=10:min-keyint=10"}}
HEVC = {"codec": "libx265", "options": {"preset": "ultrafast", "x265-params": _X265 + ":keyint=10:min-keyint=10"}}
VP9 = {"codec": "libvpx-vp9", "options": {"g": "12", "cpu-used": "8", "deadline": "realtime"}}
AV1 = {"codec": "libsvtav1", "options": {"g": "16", "preset": "12", "svtav1-params": "lp=1"}, "size": (64, 64)}
MPEG4 = {"codec": "mpeg4", "options": {"g": "12", "bf": "2"}}

# The arguments of `encode`. HEVC's and MPEG-4's GOPs are open.
KINDS = {
    "h264.mp4": H264,
    "h264.mkv": H264,
    "h264.avi": H264,
    "h264.ts": H264,
    "open_gop.mp4": OPEN_H264,
    "open_gop.avi": OPEN_H264,
    "with_sound.mp4": H264 | {"sound": True},
    "with_sound.mkv": H264 | {"sound": True},
    "fragmented.mp4": H264 | {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "edit_list.mp4": H264 | {"cut": 5},
    "variable_rate.mp4": H264 | {"variable": True},
    "variable_rate.mkv": H264 | {"variable": True},
    "intra_refresh.mp4": {"codec": "libx264", "options": {"x264-params": "keyint=12:intra-refresh=1:bframes=0:ref=1"}},
    "interlaced.mp4": {"codec": "libx264", "options": {"x264-params": _X264 + ":interlaced=1"}},
    "turned_90.mp4": H264 | {"rotation": 90},
    "turned_180.mp4": H264 | {"rotation": 180},
    "turned_270.mp4": HEVC | {"rotation": -90},
    "ten_bits.mp4": H264 | {"pixels": "yuv420p10le"},
    "bt709.mp4": H264 | {"matrix": 1},
    "full_range.mp4": H264 | {"matrix": 1, "full": True},
    "odd_444.mp4": H264 | {"pixels": "yuv444p", "size": (51, 35)},
    "hevc.mp4": HEVC,
    "hevc_bt2020.mkv": HEVC | {"pixels": "yuv420p10le", "matrix": 9},
    "vp9.webm": VP9,
    "vp9.mp4": VP9,
    "odd_vp9.webm": VP9 | {"size": (51, 35)},
    "av1.mp4": AV1,
    "av1.webm": AV1,
    "mpeg4.mp4": MPEG4,
    "mpeg4.avi": MPEG4,
    "mpeg4_bt709.mkv": MPEG4 | {"matrix": 1},  # which only the container states
    "packed.avi": MPEG4 | {"packed": True},
    "vp8.webm": {"codec": "libvpx", "options": {"g": "12"}},
    "mjpeg.avi": {"codec": "mjpeg", "pixels": "yuvj420p", "full": True},
}
IS_X86 = platform.machine() in ("x86_64", "AMD64")
_FORMATS = {"mkv": "matroska", "ts": "mpegts", "mpg": "mpeg", "wmv": "asf"}


@functools.cache
def video(kind, frames=40, seed=0):
    """The bytes of one of KINDS."""
    return encode(kind.rpartition(".")[2], frames=frames, seed=seed, **KINDS[kind])


def pictures(frames, size, seed=0):
    """A coloured pattern that moves, so that no two are alike."""
    y, x = np.mgrid[: size[1], : size[0]]
    phases = np.random.default_rng(seed).uniform(0, 6, 3)
    for n in range(frames):
        waves = [np.sin((x + 2 * n) / (5 + 2 * c) + p) * np.cos((y - n) / (7 - c)) for c, p in enumerate(phases)]
        yield (128 + 120 * np.stack(waves, axis=2)).astype(np.uint8)


def encode(
    extension,
    codec,
    options=None,
    *,
    frames=40,
    size=(64, 48),
    seed=0,
    pixels="yuv420p",
    matrix=None,
    full=False,
    rotation=0,
    variable=False,
    cut=0,
    sound=False,
    packed=False,
    muxer=None,
):
    """At 25 frames a second. An edit list hides the first `cut` frames."""
    import av

    os.environ.setdefault("SVT_LOG", "0")
    file = io.BytesIO()
    with av.open(file, "w", _FORMATS.get(extension, extension), container_options=muxer or {}) as container:
        stream = container.add_stream(codec, 25, dict(options or {}))
        stream.width, stream.height, stream.pix_fmt = *size, pixels
        stream.codec_context.thread_count = 1
        stream.codec_context.color_range = 2 if full else 1
        if matrix is not None:
            stream.codec_context.colorspace = matrix
        if rotation:
            stream.set_display_rotation(rotation)
        audio = container.add_stream("aac", 16000, layout="mono") if sound else None
        steps = np.random.default_rng(seed).integers(1, 5, frames) if variable else np.ones(frames, int)
        packets = []
        for picture, tick in zip(pictures(frames, size, seed), np.cumsum(steps) - steps[0], strict=True):
            frame = av.VideoFrame.from_ndarray(picture).reformat(format=pixels, threads=1)
            frame.pts, frame.time_base = int(tick) - cut, Fraction(1, 25)
            packets += stream.encode(frame)
        packets += stream.encode()
        packets = _packed(packets) if packed else packets
        if audio:
            noise = np.random.default_rng(seed).uniform(-0.5, 0.5, (1, 640 * frames)).astype(np.float32)
            frame = av.AudioFrame.from_ndarray(noise, "fltp", "mono")
            frame.sample_rate, frame.pts = 16000, 0
            packets += audio.encode(frame) + audio.encode()
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()


def remux(data, file, format, first=0, edit=lambda number, packet: None, kind="video", **options):
    """Copy one stream, from this packet on, to a path or a file."""
    import av

    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format, container_options=options) as copy:
        stream = copy.add_stream_from_template(getattr(source.streams, kind)[0], opaque=True)
        for number, packet in enumerate(source.demux(**{kind: 0})):
            if packet.size and number >= first:
                edit(number, packet)
                packet.stream = stream
                copy.mux(packet)
    return file.getvalue() if isinstance(file, io.BytesIO) else file.read_bytes()


def _packed(packets):
    """As DivX stores B-frames: the first joins the packet before it, and an empty frame follows the last."""
    import av

    contents = [bytes(packet) for packet in packets]
    is_b = [data[data.find(b"\0\0\1\xb6") + 4] >> 6 == 2 for data in contents] + [False]
    result = []
    for n, packet in enumerate(packets):
        following = contents[n + 1] if is_b[n + 1] else b""
        data = following or b"\0\0\1\xb6\x50\x4f" if is_b[n] else contents[n] + following
        new = av.Packet(data.replace(b"\0\0\1\xb2Lavc", b"\0\0\1\xb2DivX503b1393p"))
        new.stream, new.time_base, new.pts, new.dts = packet.stream, packet.time_base, n, n
        new.is_keyframe = packet.is_keyframe
        result.append(new)
    return result


def rgb(frame):
    """What PyAV gives on x86-64. Other CPUs' code in FFmpeg rounds otherwise, so there its sums are written out."""
    if IS_X86:
        return frame.to_ndarray(format="rgb24", threads=1)
    name, fields = frame.format.name, 1 + frame.interlaced_frame
    if name.replace("j", "") not in ("yuv420p", "yuv422p") or frame.height % (2 * fields):
        bilinear_and_exact = 0xC0002
        return frame.to_ndarray(format="rgb24", interpolation=bilinear_and_exact, threads=1)
    y, x = np.ogrid[: frame.height, : frame.width]
    rows = y if "422" in name else y // (2 * fields) * fields + y % fields
    luma, u, v = (np.frombuffer(plane, np.uint8).reshape(plane.height, -1).astype(int) for plane in frame.planes)
    u, v = u[rows, x // 2] - 128, v[rows, x // 2] - 128
    red, blue = {1: (0.2126, 0.0722), 9: (0.2627, 0.0593)}.get(frame.colorspace, (0.299, 0.114))
    black, gain, scale = (0, 1, 2) if frame.color_range == 2 or "j" in name else (16, 255 / 219, 255 / 112)

    def times(values, factor):
        return values * round(8192 * factor) >> 13

    to_red, to_blue, green = scale * (1 - red), scale * (1 - blue), red + blue - 1
    tints = times(v, to_red), times(u, to_blue * blue / green) + times(v, to_red * red / green), times(u, to_blue)
    return np.stack([times(luma[y, x] - black, gain) + tint for tint in tints], axis=2).clip(0, 255).astype(np.uint8)


@functools.cache
def plain(data):
    """All frames as upright RGB, decoded from the start, and their times from the first."""
    import av

    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        frames = list(container.decode(video=0))
        pixels = [np.rot90(rgb(frame), frame.rotation // 90) for frame in frames]
        times = np.sort([frame.time for frame in frames])
    return np.stack(pixels), times - times[0]


def decoded(index, data, frames):
    """Upright RGB, by way of the index."""
    clip, track = Clip(index, np.array(frames), len(data)), index.track
    read = np.frombuffer(b"".join(data[start : start + size] for start, size in clip.spans), np.uint8)
    found = {number: rgb(frame) for number, frame in clip.decode(read)}
    pixels = np.stack([found[number] for number in frames])
    pixels = pixels.swapaxes(1, 2) if track.transposed else pixels
    return pixels[:, :: -1 if track.flips_y else 1, :: -1 if track.flips_x else 1]


def write(root, files):
    """`files` has each path's bytes, or its kind. Returns the whole paths."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(video(content) if isinstance(content, str) else content)
    return [str(root / name) for name in files]
