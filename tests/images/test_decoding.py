"""Images as people have them."""

import io
import os
import threading

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile

from onnxruntime_ep_amx.images import decoding
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.tasks.base.imaging import ImageTask
from tests.support.images import picture

PICTURE = picture(90, 61)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def test_every_form_of_one_image_gives_the_same_bits(embedder, tmp_path):
    PICTURE.save(path := tmp_path / "a.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    turned = saved(PICTURE.transpose(Image.Transpose.ROTATE_90), exif=exif)
    unread = Image.open(io.BytesIO(turned))
    forms = [path, str(path), np.asarray(PICTURE), PICTURE.convert("RGBA"), turned, unread, unread]
    forms += [saved(PICTURE, format, lossless=True) for format in ("BMP", "TIFF", "WEBP", "PPM")]
    (expected,) = embedder.encode(PICTURE)
    assert (embedder.encode(forms) == expected).all()
    assert all((embedder.encode(form) == expected).all() for form in forms)
    assert unread.size == (61, 90)  # The caller's own is not turned.


def test_other_modes_count_as_they_look(embedder):
    grey, palette = PICTURE.convert("L"), PICTURE.quantize()
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    cut_out, on_white = PICTURE.convert("RGBA"), PICTURE.copy()
    cut_out.paste((0, 0, 0, 0), (0, 0, 40, 61))
    on_white.paste("white", (0, 0, 40, 61))
    files = [saved(grey), saved(deep), saved(palette, "GIF"), saved(cut_out)]
    files.append(saved(PICTURE.convert("CMYK"), "TIFF"))
    looks = [*(each.convert("RGB") for each in (grey, grey, palette)), on_white, PICTURE]
    np.testing.assert_array_equal(embedder.encode(files), embedder.encode(looks))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (saved(PICTURE, "JPEG")[:-500], "the image is damaged: .*truncated"),
        (b"", "is damaged, or none of JPEG"),
        (saved(PICTURE, "EPS"), "is damaged, or none of JPEG"),
        (saved(PICTURE.convert("F"), "TIFF"), "32-bit values"),
        (Image.new("RGB", (0, 5)), "is empty"),
        (np.zeros((3, 9, 9), np.float32), r"array of float32 \[3, 9, 9\]"),
        ("missing.jpg", "missing.jpg is no file"),
        ("https://example.invalid/a.jpg", "only files are read"),
        (None, "is a NoneType"),
    ],
    ids=range(9),
)
def test_a_bad_image_is_named(embedder, image, message):
    with pytest.raises(AmxError, match=f"At index 1, .*{message}"):
        embedder.encode([PICTURE, image])


def test_a_pipe_is_not_waited_for(embedder, tmp_path):
    os.mkfifo(pipe := tmp_path / "a.jpg")
    with pytest.raises(AmxError, match="is no file"):
        embedder.encode(pipe)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", ["9000 9000", "12000 12000", "60000 60000", "1 50000"])
def test_too_many_pixels_are_refused_before_any_is_decoded(embedder, monkeypatch, size):
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    with pytest.raises(AmxError, match="the limit is 80,000,000"):
        embedder.encode(f"P6 {size} 255\n".encode())


def test_with_a_warning_the_others_get_their_results(classifier, embedder, caplog):
    images = [PICTURE, b"junk", picture(20, 20)]
    first, failed, last = classifier.predict(images, errors="warn")
    assert failed is None and [first, last] == classifier.predict(images[::2])
    vectors = embedder.encode(images, errors="warn")
    assert np.isnan(vectors[1]).all() and (vectors[::2] == embedder.encode(images[::2])).all()
    assert caplog.text.count("At index 1, the image is damaged") == 2
    assert classifier.predict(b"junk", errors="warn") == [None]


def test_a_batch_of_ray(classifier):
    cells = np.empty(3, object)
    cells[:] = [np.asarray(PICTURE), b"junk", saved(PICTURE)]
    added, (expected,) = classifier({"image": cells}), classifier.predict(PICTURE)
    assert added["label"].tolist() == [expected.label, None, expected.label]
    assert [error is None for error in added["error"]] == [True, False, True]


def test_the_next_batch_is_decoded_while_one_runs(embedder, monkeypatch):
    size, taken, second_batch = 2048 // embedder.max_tokens, [], threading.Event()
    read_pixels, run, running = decoding.read_pixels, ImageTask.run, threading.Event()

    def images():
        for index in range(4 * size):
            taken.append(index)
            yield PICTURE if index < size else PICTURE.copy()

    def reading(image, steps):
        if image is not PICTURE:
            assert running.wait(60)
            second_batch.set()
        return read_pixels(image, steps)

    def waiting(self, rows, keep=None):
        assert running.is_set() or len(taken) == 2 * size  # No more are held.
        running.set()
        assert second_batch.wait(60)
        return run(self, rows, keep)

    monkeypatch.setattr(decoding, "read_pixels", reading)
    monkeypatch.setattr(ImageTask, "run", waiting)
    assert len(embedder.encode(images())) == 4 * size
