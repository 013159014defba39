"""What runs in each rank that `sft` starts."""

from longspan.parallel.launch import serve
from longspan.parallel.machines import Seat, read_seat
from longspan.train.run import train_as

if __name__ == "__main__":
    serve(lambda given: str(train_as(read_seat() or Seat(), given, quiet=True)))
