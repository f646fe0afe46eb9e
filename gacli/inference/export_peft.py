"""`gacli export --format peft`: a run's adapters alone, as a folder that PEFT loads."""

from pathlib import Path

from gacli.assembly.adapter_file import read_adapters
from gacli.config.schema import Config
from gacli.config.schema.models import HubConfig
from gacli.data.base import DataInfo
from gacli.errors import UserError
from gacli.inference.export_hf import new_folder, tokenizer_files
from gacli.inference.load import with_kept_preset
from gacli.messages import counted
from gacli.models.causal.names import is_conv1d
from gacli.models.causal.settings import DEFAULTS
from gacli.models.hub import causal_settings
from gacli.models.lora.peft import Matrices, write_adapter
from gacli.runs.files import write_files
from gacli.runs.folder import RunFolder, adapters_beside
from gacli.tasks import make_task


def export(config: Config, model_path: Path, destination: Path) -> tuple[Path, list[str]]:
    """Return the folder, and lines that describe it."""
    run = RunFolder(model_path.parent)
    info = DataInfo.from_json(run.data_info.read_text("utf-8"))
    kept, problem = with_kept_preset(config, run).model, make_task(config.task).problem(info)
    if not (config.lora.is_on and isinstance(kept, HubConfig) and causal_settings(kept, problem)):
        raise UserError(
            "--format peft writes the adapters of a Hugging Face language model of the types "
            f"{', '.join(DEFAULTS)}, trained with lora.rank or lora.path. Use another --format, or "
            "model.keras."
        )
    assert isinstance(config.model, HubConfig)
    if not config.model.pretrained:
        raise UserError(
            "The run has model.pretrained=false, so its adapters fit no published weights. Use "
            "--format hf."
        )
    settings, arrays = read_adapters(adapters_beside(model_path))
    adapters = {
        name: Matrices(arrays[f"a/{name}"], arrays[f"b/{name}"], alpha)
        for name, alpha in settings["alphas"].items()
    }
    base_model = config.model.preset.removeprefix("hf://")
    with new_folder(destination) as folder:
        write_files(folder, tokenizer_files(kept.preset, info))
        write_adapter(
            folder,
            adapters,
            dropout=settings["dropout"],
            targets=settings["targets"],
            base_model=base_model,
            fan_in_fan_out=any(map(is_conv1d, adapters)),
        )
    return destination, [f"{counted(len(adapters), 'adapter')} for {base_model}, and its tokenizer"]
