"""The optimizer's side of a distributed training loop. The loader never imports this package."""

from dataloader2.training._adaptive import AdaptiveBatchSize
from dataloader2.training._outputs import gather_outputs, reduce_outputs
from dataloader2.training._planning import BatchPlan
from dataloader2.training._sharded_optimizer import ShardedOptimizer
from dataloader2.training._step import Step

__all__ = ["AdaptiveBatchSize", "BatchPlan", "ShardedOptimizer", "Step", "gather_outputs", "reduce_outputs"]
