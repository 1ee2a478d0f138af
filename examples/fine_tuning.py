"""Train on prompts and answers: whole examples share rows, and only the answers count in the loss.

python examples/fine_tuning.py
"""

import random

import torch
from torch import nn

from dataloader2 import DataLoader2
from datapipes.iter import IterableWrapper

EOS, ROW = 0, 128


def example(rng: random.Random) -> dict[str, list[int]]:
    """The prompt is random letters, which no model could learn. The answer is their number."""
    letters = "".join(rng.choices("abcdefgh", k=rng.randrange(1, 20)))
    prompt, answer = list(f"{letters}=".encode()), list(str(len(letters)).encode())
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, 32), nn.Embedding(ROW, 32)
        self.layer = nn.TransformerEncoderLayer(32, 1, 64, dropout=0, batch_first=True)
        self.out = nn.Linear(32, 128)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        documents = batch["document_ids"]
        sees = (documents[:, :, None] == documents[:, None, :]).tril()  # earlier tokens of its own example
        hidden = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        return self.out(self.layer(hidden, ~sees))


def main() -> None:
    rng = random.Random(0)
    examples = IterableWrapper([example(rng) for _ in range(2000)])
    pipe = examples.shuffle().pack_indexed(ROW, eos_id=EOS, split=False).sharding_filter().batch(4).collate()

    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with DataLoader2(pipe, seed=0) as loader:
        for epoch in range(3):
            losses, filled = [], []
            for batch in loader:
                loss = nn.functional.cross_entropy(model(batch)[:, :-1].mT, batch["labels"][:, 1:])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
                filled.append(batch["document_ids"] > 0)
            mean, share = sum(losses) / len(losses), torch.cat(filled).float().mean()
            print(f"epoch {epoch} loss {mean:.4f} filled {share:.3f}")


if __name__ == "__main__":
    main()
