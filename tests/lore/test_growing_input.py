"""An input that grows under its task is dumped at the size that it had."""

from tests.lore.dumps import dump_of
from tests.support import compressible
from tests.support.files import assert_holds, put


def test_an_input_that_is_extended_without_being_written_is_dumped_as_it_was(mount):
    data = put(mount / "in", compressible(1000))
    dump = dump_of(mount, "cat in >/dev/null && truncate -s 1M in")
    assert_holds(dump / "input-0/in", data)
