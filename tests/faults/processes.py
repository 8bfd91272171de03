"""Run commands as real processes, forked from one that has done the slow imports."""

import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.cli.running import Run

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "pnps.cli",
        "pnps.detector",
        "pytest",
        "scipy.sparse.csgraph",
        "scipy.stats",
        "sklearn.cluster",
        "sklearn.metrics",
        "torch._dynamo",
        "transformers.image_processing_base",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.siglip.modeling_siglip",
    ]
)


class Process:
    """A running `pnps ARGUMENTS`. `prepare` is called first, in the new process."""

    def __init__(self, *arguments, cache, prepare=None):
        self._log_directory = tempfile.TemporaryDirectory()
        self._encoded = _CONTEXT.RawValue("i")
        ready = _CONTEXT.RawValue("b")
        tokens = [str(argument) for argument in arguments]
        self._process = _CONTEXT.Process(
            target=_run_command,
            args=(tokens, cache, prepare, self._log_directory.name, self._encoded, ready),
        )
        self._process.start()
        while not ready.value and self._process.is_alive():
            time.sleep(0.001)

    @property
    def encoded_count(self):
        """The number of images that the backbone has encoded."""
        return self._encoded.value

    def kill(self):
        self._process.kill()
        return self.wait()

    def wait(self):
        self._process.join()
        with self._log_directory as log_directory:
            out, err = (Path(log_directory, name).read_text() for name in ("1", "2"))
        return Run(self._process.exitcode, out, err)


def _run_command(tokens, cache, prepare, log_directory, encoded, ready):
    import torch

    from pnps.cli import main
    from pnps.encoders import VisionLanguageEncoder

    def encode_and_count(encoder, pixels, names, encode=VisionLanguageEncoder.encode_images):
        encoded.value += len(pixels) if pixels.any() else 0
        return encode(encoder, pixels, names)

    VisionLanguageEncoder.encode_images = encode_and_count
    torch.set_num_threads(1)
    os.environ["PNPS_CACHE"] = str(cache)
    for descriptor in (1, 2):
        os.dup2(os.open(Path(log_directory, str(descriptor)), os.O_WRONLY | os.O_CREAT), descriptor)
    if prepare:
        prepare()
    ready.value = True
    sys.exit(main(tokens))


def limit_file_size(size):
    """Simulate a full disk: no file may grow past `size` bytes."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def kill_at_step(directory, step):
    """Kill this process just before its `step`-th modification in `directory`."""
    remaining = [step]

    def hook(event, details):
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        changes = event in ("os.rename", "os.remove", "os.mkdir", "shutil.rmtree")
        if (writes or changes) and str(details[0]).startswith(str(directory)):
            remaining[0] -= 1
            if remaining[0] < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
