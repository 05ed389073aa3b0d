"""From an image's file to its pixels. It needs no model."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

from tailbite.errors import InputError

MOST_IMAGE_BYTES = 32 << 20
MOST_PIXELS = 64_000_000
_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"  # Pillow hands some others to outside programs
_TOO_LARGE = f"the image has more than {MOST_PIXELS:,} pixels; scale it down"


def read_image(given: object) -> Image.Image:
    """In RGB and upright, with white behind what is transparent. Of an animation, the first frame."""
    if not isinstance(given, bytes | bytearray | Image.Image):
        raise InputError(f"an image must be the bytes of its file or a PIL image, not {type(given).__name__}")
    if not isinstance(given, Image.Image) and len(given) > MOST_IMAGE_BYTES:
        raise InputError(f"the image's file is larger than {MOST_IMAGE_BYTES >> 20} MiB; scale it down")
    try:
        image = given if isinstance(given, Image.Image) else Image.open(io.BytesIO(given), formats=_FORMATS)
        if 0 < image.width * image.height <= MOST_PIXELS:
            return _in_rgb(ImageOps.exif_transpose(image))
    except UnidentifiedImageError:
        raise InputError(f"the image is none of {', '.join(_FORMATS)}; save it as one of them") from None
    except Image.DecompressionBombError:
        raise InputError(_TOO_LARGE) from None
    except Exception as error:  # a decoder trips over a damaged file with errors of many kinds
        raise InputError(f"the image cannot be read ({error!s:.80}); save it again") from error
    raise InputError(_TOO_LARGE if image.width * image.height else "the image has no pixels")


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip its values to 255, and leave a white page
        image = image.convert("I").point(lambda value: value / 257)
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
