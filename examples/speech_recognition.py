"""Train a small CTC recogniser on batches of like durations, stop on two ranks, and finish on one.

torchrun --nproc-per-node 2 examples/speech_recognition.py runs/speech --steps 20
python examples/speech_recognition.py runs/speech

--manifest is a CSV file with the columns path, text and duration. Without it, the data is the telephone
prompts that Allison Smith recorded for Asterisk (CC BY-SA 3.0):
apt-get install asterisk-core-sounds-en asterisk-core-sounds-en-wav
"""

import argparse
import csv
import gzip
import os
from collections import Counter
from functools import partial
from pathlib import Path

import soundfile
import torch
import torch.distributed as dist
from torch import nn

from dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)
from datapipes.iter import CsvSource, pad_collate

PROMPTS = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
TRANSCRIPTS = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")
RATE, HOP = 8000, 160
LETTERS = "_ 'abcdefghijklmnopqrstuvwxyz"  # the first is CTC's blank


def write_manifest(path: Path) -> None:
    with gzip.open(TRANSCRIPTS, "rt") as lines, path.open("w", newline="") as file:
        (table := csv.writer(file)).writerow(["path", "text", "duration"])
        for name, _, text in (line.strip().partition(": ") for line in lines):
            is_spelt_out = not any(each.isdigit() or each in "[(<" for each in text)
            if text and is_spelt_out and (sound := PROMPTS / f"{name}.wav").exists():
                table.writerow([sound, text, soundfile.info(sound).duration])


def prepare(row: dict) -> dict:
    letters = [LETTERS.index(each) for each in row["text"].lower() if each in LETTERS[1:]]
    return {"name": row["path"], "audio": row["path"], "labels": torch.tensor(letters, dtype=torch.long)}


class Recogniser(nn.Module):
    """From samples to the letters' log-probabilities, 50 times a second."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.first, self.last = nn.Conv1d(129, width, 5, padding=2), nn.Conv1d(width, len(LETTERS), 1)
        self.middle = nn.ModuleList(nn.Conv1d(width, width, 5, padding=2 * n, dilation=n) for n in (1, 2, 3))

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        spectra = torch.stft(audio, 256, HOP, window=torch.hann_window(256), return_complex=True)
        hidden = self.first((spectra.abs() + 0.01).log() / 2 + 1)
        for layer in self.middle:
            hidden = hidden + layer(hidden.relu())
        return self.last(hidden.relu()).permute(2, 0, 1).log_softmax(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the checkpoint")
    parser.add_argument("--manifest", type=Path)
    parser.add_argument("--longest", type=float, default=10, help="leave out clips of more seconds")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--steps", type=int, help="save and stop after so many steps")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    distributed, first = "RANK" in os.environ, os.environ.get("RANK", "0") == "0"
    manifest, checkpoint = args.manifest or args.folder / "prompts.csv", args.folder / "checkpoint.pt"
    args.folder.mkdir(parents=True, exist_ok=True)
    if first and not (args.manifest or checkpoint.exists()):
        write_manifest(manifest)

    torch.manual_seed(0)
    model = network = Recogniser()
    if distributed:
        dist.init_process_group("gloo")
        dist.barrier()  # the manifest is written
        model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)

    clips = CsvSource(manifest).where([("duration", "<", args.longest)])
    batches = clips.shuffle().batch_by_size(2 * args.longest, sizes="duration").sharding_filter()
    pipe = batches.map(prepare, each=True).decode_audio(RATE, input_col="audio")
    pipe = pipe.collate(partial(pad_collate, with_lengths=True))
    service = SequentialReadingService(
        DistributedReadingService(), MultiProcessingReadingService(args.workers)
    )
    with DataLoader2(pipe, reading_service=service, seed=0) as loader:
        parts = {"model": network, "optimizer": optimizer, "loader": loader}
        saved = torch.load(checkpoint) if checkpoint.exists() else {}
        for name in parts.keys() & saved:
            parts[name].load_state_dict(saved[name])

        heard, step = [], 0  # the names only show that no clip is lost or repeated
        while loader.epoch < args.epochs and step != args.steps:
            epoch, losses = loader.epoch, []
            for batch in loader:
                (audio, samples), (labels, letters) = batch["audio"], batch["labels"]
                loss = nn.functional.ctc_loss(
                    model(audio), labels, samples // HOP + 1, letters, zero_infinity=True
                )
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                losses.append(loss.item())
                heard += batch["name"]
                if (step := step + 1) == args.steps:
                    break
            if first and losses:
                print(f"epoch {epoch} loss {sum(losses) / len(losses):.3f}")

    of_ranks = [heard] * int(os.environ.get("WORLD_SIZE", 1))
    if distributed:
        dist.all_gather_object(of_ranks, heard)
        dist.destroy_process_group()
    if first:  # one rank's state restores them all
        heard = [name for names in (saved.get("heard", []), *of_ranks) for name in names]
        torch.save({"heard": heard} | {name: part.state_dict() for name, part in parts.items()}, checkpoint)
        print(f"of {len(clips)} clips, by times heard: {dict(Counter(Counter(heard).values()))}")


if __name__ == "__main__":
    main()
