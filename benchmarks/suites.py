"""The cases that `make bench` times."""

CORE = [
    *(f"rms:32768x{width}" for width in (1024, 4096, 8192)),
    "rms:16384x16384",
    "rms:4096x65536",
    "rms:4096x4096",
    "rms:16384x2240",
    "rms:1048576x128",
    "rms:16384x4096:fp32",
    "rms:32x4096",
    "ln:8192x768",
    "ln:65536x768",
    "ln:32768x1600:fp16",
    "ln:16384x5120",
    "ln:8192x12288",
    "ln:1048576x64",
    "ln:147456x128",
    "ln:32768x1024:fp32",
    "ln:32768x1001",
    "lnT:1x768x768x128",
    "qk:16384x32x128",
    "add:16384x4096",
    "gate:16384x4096",
    "ada:1x21x1560x1536",
    "ada:1x21x1560x5120",
    "ada:4x1x4096x3072",
    "chan:64x256x56x56",
]
MORE_FUSIONS = [
    "token:1x16384x3072",
    "addada:1x21x1560x1536",
    "add32:16384x4096",
    "chan:1x384x21x60x104",
    *(f"{kind}:16384x32x128" for kind in ("rope", "rope32", "ropeflux")),
    "ropewan:32760x12x128",
    "drop:65536x768",
    "swiglu:8192x8192",
    "geglu:16384x2560",
    "rotate:16384x32x128",
    *(
        f"{add}fp8{scaling}:16384x{width}"
        for add in ("", "add")
        for scaling in ("row", "group", "static")
        for width in (4096, 7168)
    ),
]
IMAGES = [
    *(
        f"{kind}:{sizes}"
        for kind in ("gn", "gnL")
        for sizes in ("8x320x128x128", "32x1280x32x32", "1x128x1024x1024")
    ),
    "gn:1x256x17x128x128",
    "gn:1024x512x7x7",
    "gn:256x1024x14x14",
    "gnT:16x640x64x64",
    "in:2x32x128x128x128",
    "l2:1x96x4x480x832",
    "l2:1x384x4x120x208",
    "chan:1024x768x7x7",
    "chan:128x1536x14x14",
]
AWKWARD = [
    "lnP:128x96x56x56",
    "lnG:64x1500x512",
    "lnA:32768x1024",
    "ln:64x301056",
    "path:128x3136x96",
    "half:32768x1024",
    "ada:8192x1x16x256",
    "ada:8192x1x4x1024",
    "rope:16384x16x72",
    "rope:16384x16x80",
]
SHORT = [
    "rms:8x4096",
    *(f"gnL:{sizes}" for sizes in ("2x1280x8x8", "2x1280x16x16", "2x640x32x32", "2x320x64x64")),
]
STANDARD = CORE + MORE_FUSIONS + IMAGES + AWKWARD + SHORT
# Their backward is also timed beside another stream's kernel, as DDP and FSDP run it.
BESIDE = ["rms:32768x4096", "ln:65536x768", "add:16384x4096", "gn:8x320x128x128"]
HOST = ["rms:8x4096", "ln:8x4096"]
# The cases that the picture shows, under names that need no key.
PICTURED = {
    "rms:32768x4096": "RMSNorm, width 4096",
    "ln:65536x768": "LayerNorm, width 768",
    "ln:147456x128": "LayerNorm, width 128",
    "add:16384x4096": "Residual add + RMSNorm",
    "ada:1x21x1560x1536": "LayerNorm + adaLN",
    "rope:16384x32x128": "QK-norm + RoPE",
    "swiglu:8192x8192": "SwiGLU",
    "chan:64x256x56x56": "LayerNorm over channels",
    "gn:8x320x128x128": "GroupNorm + SiLU",
    "gnL:8x320x128x128": "The same, channels last",
}
