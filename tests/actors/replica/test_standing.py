import pytest

from actors.replica.standing import PrefillSpeed
from cache.shares import Accounts, Share


def test_a_speed_is_told_once_it_is_measured_and_is_then_forgotten():
    speed = PrefillSpeed()
    assert speed.read(0.1, 100, now=1) == 0
    assert speed.read(4, 4000, now=5) == pytest.approx(0.001)
    assert speed.read(4, 4000, now=600) == 0


def test_room_is_what_is_free_or_else_the_rest_of_a_share_and_never_over_the_cap():
    accounts = Accounts(100, {"heavy": Share(weight=3), "capped": Share(cap=0.1)})
    accounts.held.update(heavy=40, light=60)
    assert accounts.rooms(["heavy", "light", "capped"], free=0) == {
        "heavy": 35,
        "light": 0,
        "capped": 10,
    }
    assert accounts.rooms(["light"], free=5) == {"light": 5}
