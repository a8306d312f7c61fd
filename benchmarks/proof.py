"""CPU time and peak memory of `tpu-compat port` on BERT's run_classifier.py, against its training on legacy.

Usage: python benchmarks/proof.py [--layers 12] [--width 768] [--init_checkpoint PATH]

Both take 20 steps of 4 made-up examples of 64 tokens. The sizes are BERT-base's by default.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

WORDS, STEPS, BATCH = 30522, 20, 4


def write_project(folder: Path, layers: int, width: int) -> list[str]:
    """Returns the script's flags."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    words += (f"w{number}" for number in range(WORDS - len(words)))
    (folder / "vocab.txt").write_text("\n".join(words))
    rng = random.Random(0)
    sentences = (" ".join(rng.choices(words[4:], k=20)) for _ in range(STEPS * BATCH))
    rows = (f"{rng.randrange(2)}\t1\t2\t{each}\t{each}" for each in sentences)
    (folder / "train.tsv").write_text("\n".join(["header", *rows]))
    sizes = dict(hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers)
    config = dict(vocab_size=WORDS, type_vocab_size=2, num_attention_heads=12, **sizes)
    (folder / "bert.json").write_text(json.dumps(config))
    return [
        *"--task_name=mrpc --do_train --data_dir=. --vocab_file=vocab.txt".split(),
        *"--bert_config_file=bert.json --max_seq_length=64 --num_train_epochs=1".split(),
        f"--train_batch_size={BATCH}",
    ]


def cost(folder: Path, *words: str) -> tuple[float, float]:
    """Seconds of CPU of the command with all its processes, and the GiB of the largest of them."""
    process = subprocess.Popen([sys.executable, "-m", "tpu_compat", *words], cwd=folder)
    _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"tpu-compat {words[0]} failed.")
    return used.ru_utime + used.ru_stime, used.ru_maxrss / 2**20


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--init_checkpoint", type=os.path.abspath)
    given, bert = parser.parse_args(), importlib.util.find_spec("bert")
    if not bert or not bert.origin:
        sys.exit("This needs the package bert-tensorflow, which `make test` installs.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        script = [str(Path(bert.origin).with_name("run_classifier.py"))]
        script += write_project(folder, given.layers, given.width)
        script += [f"--init_checkpoint={given.init_checkpoint}"] * bool(given.init_checkpoint)
        legacy = cost(folder, "run", "--backend", "legacy", *script, "--output_dir=legacy")
        port = cost(folder, "port", "--out", "port", *script, "--output_dir=unused")
    for title, (seconds, peak) in (("20 steps on legacy", legacy), ("port", port)):
        print(f"{title}: {seconds:.0f} s of CPU ({seconds / legacy[0]:.1f} times), {peak:.1f} GiB")
