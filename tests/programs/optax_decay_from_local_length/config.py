from dataclasses import dataclass

import optax


@dataclass(frozen=True)
class Config:
    epochs: int = 2
    batch: int = 10
    steps: int = 8
    peak_lr: float = 0.1

    def optimizer(self, local_examples):
        decay_steps = self.epochs * local_examples // self.batch
        return optax.sgd(optax.cosine_decay_schedule(self.peak_lr, decay_steps), momentum=0.9)
