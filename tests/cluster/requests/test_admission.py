from cluster.requests.admission import SAMPLES, Backlog


def test_the_wait_follows_the_pace_of_starts_while_the_queue_lasts():
    backlog = Backlog()
    backlog.queued = SAMPLES + 11
    for n in range(SAMPLES + 1):
        backlog.start(arrived=0, now=2.0 * n)
        assert backlog.wait() == 2 * backlog.queued * n / SAMPLES  # believed by degrees
    assert backlog.wait() == 20
    backlog.leave(10)
    backlog.queued = 500  # a new burst, perhaps of other prompts
    assert backlog.wait() == 0


def test_requests_that_never_queued_say_nothing_of_the_pace():
    backlog = Backlog()
    backlog.queued = 1  # such as one whose adapter is downloading
    for n in range(100):
        backlog.queued += 1
        backlog.start(arrived=5.0 * n, now=5.0 * n + 0.1)
    backlog.queued += 50
    assert backlog.wait() == 0
