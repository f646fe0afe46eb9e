"""`gacli predict` for segmentation: a mask file for each image or case."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import tensorflow as tf

from gacli.accumulation.micro_batches import MicroBatch
from gacli.data.cases.codec import CaseCodec
from gacli.data.cases.files import CaseImage
from gacli.data.cases.intensity import measure
from gacli.data.cases.slabs import Shape, resampled
from gacli.data.masks.scheme import Scheme
from gacli.errors import UserError
from gacli.runs.predictions import creating
from gacli.runs.progress import Progress
from gacli.tasks.head import Head, find_head
from gacli.tasks.predictor import Predictor
from gacli.tasks.segmentation.windows import SlidingWindows, large_zeros, likeliest
from gacli.tasks.segmentation.writing import mask_paths, own_suffix, write_masks


class MaskWriter(Predictor):
    """Writes a mask for each input, or the probabilities to an `.npy`."""

    def write(self) -> int:
        trained, request = self.trained, self.request
        source, output = Path(request.source), request.destination.path
        assert output
        if request.destination.format == "npy":
            if isinstance(trained.codec, CaseCodec):
                return self._write_probabilities(trained.codec, source, output)
            return super().write()
        head = find_head(trained.outputs, trained.problem)
        if head and isinstance(trained.codec, CaseCodec):
            return self._write_cases(trained.codec, head, source, output)
        if not (head and len(trained.problem.target_shape) == 2):
            raise UserError(
                f"Outputs of shape {trained.outputs.shape} do not make a mask image. Write them "
                "with --output NAME.npy."
            )
        names = trained.codec.read(source, self.notify).names
        results = (decoded["probabilities"] for _, decoded in self.results())
        return write_masks(results, names, source, output, trained.info)

    def _write_cases(self, codec: CaseCodec, head: Head, source: Path, output: Path) -> int:
        cases, classes = codec.find(source), self.trained.problem.classes or 0
        paths = mask_paths(list(cases), source, output, own_suffix)
        progress = Progress(self.announce, len(cases))
        for files, path in zip(cases.values(), paths, strict=True):
            image, outputs = self._apply(codec, files)
            mask = np.concatenate([likeliest(head, slab, classes) for slab in outputs])
            with creating(path) as scratch:
                image.scans[0].write_mask(mask, Scheme.of(codec.info), scratch)
            del image, outputs, mask  # Else two cases would be held while the next is read.
            progress.advance()
        return len(cases)

    def _write_probabilities(self, codec: CaseCodec, source: Path, output: Path) -> int:
        if len(cases := codec.find(source)) > 1:
            raise UserError(
                f"An .npy holds the probabilities of one case, and '{source}' has {len(cases):,}. "
                "Name one of its files, or give --output a folder for masks."
            )
        image, outputs = self._apply(codec, *cases.values())
        whole, end = None, 0
        for slab in outputs:
            values = next(iter(self.task.decode(tf.constant(slab), self.trained).values()))
            whole = large_zeros((*image.grid.shape, values.shape[-1])) if whole is None else whole
            whole[end : (end := end + len(slab))] = values
        assert whole is not None
        with creating(output) as scratch, scratch.open("wb") as file:
            np.save(file, image.scans[0].restore(whole))
        return 1

    def _apply(
        self, codec: CaseCodec, files: Sequence[str]
    ) -> tuple[CaseImage, Iterator[np.ndarray]]:
        """Read a case, and return it with the slabs of the model's outputs for its own voxels."""
        codec.require_files(files)
        image = CaseImage.read(files, codec.settings.rank, codec.channels)
        own: Shape = image.grid.shape
        shape = codec.shape_of(image.grid, files[0])
        for notice in codec.spacing_notice([] if image.grid.spacing else files[:1]):
            self.notify(notice)
        is_picture = all(scan.is_picture for scan in image.scans)
        scale = codec.scale_for(measure(image.channels), is_picture, files[0])
        windows = SlidingWindows(
            model=lambda x: self._forward(x).numpy(),
            input_shape=codec.info.input_shape,
            window=codec.window,
            overlap=codec.settings.overlap,
            batch_size=self.trained.micro_batch_size,
        )
        return image, windows(map(scale, resampled(image.slabs(), own, shape)), shape, own)

    @cached_property
    def _forward(self) -> tf.types.experimental.PolymorphicFunction:
        info = self.trained.info
        dtype = tf.float32 if "intensity" in info.preprocessing else tf.uint8

        @tf.function(input_signature=[tf.TensorSpec((None, *info.input_shape), dtype)])
        def forward(x: tf.Tensor) -> tf.Tensor:
            batch = MicroBatch(x, None, None, tf.zeros((), tf.int64), tf.range(tf.shape(x)[0]))
            return tf.cast(self.forward(batch), tf.float32)

        return forward
