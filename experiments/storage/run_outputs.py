"""The files that a run writes at its end. They replace only the run's own earlier outputs."""

import dataclasses
import io
import zipfile

from ml_collections import ConfigDict

from experiments.storage import locks, schema, work_directory
from experiments.utils import file_io
from experiments.utils.file_io import AnyPath

# No other command may replace a run's outputs as if they were its own.
_OWNER = "run"
# Arrays that each archive of an earlier format has.
_ARCHIVE_MEMBERS = {
    schema.TEST_EPISODES_FILE: {"loss.npy"},
    schema.FEATURES_FILE: {"x.npy", "y.npy", "split.npy"},
}


@dataclasses.dataclass(frozen=True)
class RunOutputs:
    """The `schema.OUTPUT_FILES` of one launch.

    Attributes:
        workdir: The work directory, which need not exist.
        program: The command: `"main"` or `"pretrain"`.
        config: The config of the launch. Its data files are never replaced.
        overwrite: Whether an output may replace a file that the run did not write.
    """

    workdir: AnyPath
    program: str
    config: ConfigDict
    overwrite: bool

    def check(self) -> None:
        """Checks that every output may be written, after recording those of an earlier format.

        Raises:
            ValueError: If an output would replace the data, or a user's file without `overwrite`.
        """
        has_unrecorded_outputs = work_directory.predates_output_records(self.workdir)
        for name in schema.OUTPUT_FILES[self.program]:
            path = self.workdir / name
            if has_unrecorded_outputs and path.is_file() and self._has_output_layout(path):
                file_io.record_output(path, path.read_bytes(), owner=_OWNER)
            inputs = list_data_paths(self.config)
            file_io.check_output(path, overwrite=self.overwrite, inputs=inputs, owner=_OWNER)

    def write(self, name: str, content: bytes) -> None:
        """Writes one output.

        Args:
            name: The file's name in the work directory.
            content: Its content.

        Raises:
            ValueError: As for `check`.
            OSError: If the write fails, or another job has taken the work directory.
        """
        locks.verify_leases()
        inputs = list_data_paths(self.config)
        file_io.write_output(
            self.workdir / name, content, overwrite=self.overwrite, inputs=inputs, owner=_OWNER
        )

    def _has_output_layout(self, path: AnyPath) -> bool:
        if work_directory.read_record(self.workdir)["program"] != self.program:
            return False
        if path.name == schema.RESULTS_FILE:
            return work_directory.read_results(self.workdir) is not None
        try:
            names = zipfile.ZipFile(io.BytesIO(path.read_bytes())).namelist()
        except zipfile.BadZipFile:
            return False
        return _ARCHIVE_MEMBERS[path.name] <= set(names)


def list_data_paths(config: ConfigDict) -> list[str]:
    """Returns the local paths of a config's data and backbone, as `inputs` of an output."""
    paths = config.data.path, config.eval.data.path, config.model.backbone
    return [path for path in paths if path and ":/" not in path]
