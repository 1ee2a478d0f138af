"""Fit a linear model to CSV and Parquet tables, and score every held-out row exactly once.

torchrun --nproc-per-node 2 examples/tables.py DIR --features area rooms --target price

DIR holds *.csv files, as a spreadsheet saves them, and *.parquet files with the same columns.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

from dataloader2 import DataLoader2, DistributedReadingService
from datapipes.iter import FileLister


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--features", nargs="+", required=True, metavar="COLUMN")
    parser.add_argument("--target", required=True, metavar="COLUMN")
    parser.add_argument("--decimal", default=".", help='"," if the CSV files write 1,5')
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    columns = [*args.features, args.target]

    def numbers(row: dict) -> torch.Tensor:
        return torch.tensor([float(str(row[name]).replace(args.decimal, ".")) for name in columns])

    sheets = FileLister(args.folder, "*.csv", allow_empty=True).open_files().parse_csv_as_dict()
    tables = FileLister(args.folder, "*.parquet", allow_empty=True).read_parquet(columns)
    rows = sheets.concat(tables).map(numbers)
    # A row's part follows from its position, so split first. A CSV file does not know its length.
    count = sum(1 for _ in rows)
    train, valid = rows.random_split({"train": 0.8, "valid": 0.2}, seed=0, total_length=count)
    spread, mean = torch.std_mean(next(iter(train.shuffle().set_seed(0).batch(10_000).collate())), dim=0)

    torch.manual_seed(0)
    model = network = nn.Linear(len(args.features), 1)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def errors(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        scaled = (batch - mean) / spread
        return model(scaled[:, :-1]).squeeze(1) - scaled[:, -1]

    train = train.shuffle().sharding_filter().batch(32).collate()
    valid = valid.sharding_filter().batch(32).collate()
    with (
        DataLoader2(train, reading_service=DistributedReadingService(), seed=0) as training,
        DataLoader2(valid, reading_service=DistributedReadingService(uneven="keep")) as validation,
    ):
        for epoch in range(args.epochs):
            for batch in training:
                optimizer.zero_grad()
                errors(model, batch).square().mean().backward()
                optimizer.step()

            # With "keep", ranks may take different numbers of steps: leave DDP out, and add up afterwards.
            totals = torch.zeros(2, dtype=torch.float64)
            with torch.no_grad():
                for batch in validation:
                    totals += torch.tensor([len(batch), errors(network, batch).abs().sum() * spread[-1]])
            if dist.is_initialized():
                dist.all_reduce(totals)
            if os.environ.get("RANK", "0") == "0":
                scored, error = totals.tolist()
                print(f"epoch {epoch}: {scored:.0f} of {count} rows scored, mean error {error / scored:.3f}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
