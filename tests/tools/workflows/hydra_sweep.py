"""A Hydra application that knows nothing of Slurm: the launcher is chosen on the command line."""

import json
from pathlib import Path

import gate
import hydra
from hydra.core.hydra_config import HydraConfig


@hydra.main(version_base=None)
def power(config):
    gate.wait()
    Path(HydraConfig.get().runtime.output_dir, "power").write_text(str(config.base**config.power))


if __name__ == "__main__":
    power()
    powers = {path.parent.name: int(path.read_text()) for path in Path("multirun").rglob("power")}
    Path("result.json").write_text(json.dumps(powers))
