"""The rules, by family. Importing this enters them all in the table."""

from tpu_compat.porting.rules import arithmetic as arithmetic
from tpu_compat.porting.rules import arrays as arrays
from tpu_compat.porting.rules import columns as columns
from tpu_compat.porting.rules import datasets as datasets
from tpu_compat.porting.rules import decoding as decoding
from tpu_compat.porting.rules import fallbacks as fallbacks
from tpu_compat.porting.rules import flow as flow
from tpu_compat.porting.rules import layers as layers
from tpu_compat.porting.rules import losses as losses
from tpu_compat.porting.rules import metrics as metrics
from tpu_compat.porting.rules import neural as neural
from tpu_compat.porting.rules import normalization as normalization
from tpu_compat.porting.rules import optimizers as optimizers
from tpu_compat.porting.rules import recurrent as recurrent
from tpu_compat.porting.rules import sequences as sequences
from tpu_compat.porting.rules import state as state
from tpu_compat.porting.rules import training as training
