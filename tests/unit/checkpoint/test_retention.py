from growable.checkpoint.metadata import SnapshotMetadata
from growable.checkpoint.retention import RetentionRules, select_expired_snapshots


def create_entries(count, interval_seconds):
    """Return timer snapshots of 10 bytes each, of which the first has the best loss."""
    return [
        SnapshotMetadata(f"{i:06}", "timer", time=i * interval_seconds, validation_loss=2.0 + i, bytes=10)
        for i in range(count)
    ]


def list_kept(entries, last=0, hourly=0, daily=0, max_size=None, restored_at=None):
    expired_ids = select_expired_snapshots(entries, RetentionRules(last, hourly, daily, max_size), (), restored_at)
    return [int(entry.id) for entry in entries if entry.id not in expired_ids]


def test_retention_keeps_the_last_the_hourly_and_the_daily_snapshots():
    assert list_kept(create_entries(200, 1800), last=2, hourly=3, daily=3) == [0, 143, 191, 195, 197, 198, 199]


def test_only_the_current_rolling_series_keeps_its_best_snapshot():
    entries = create_entries(20, 1)
    for index, entry in enumerate(entries):
        entry.series = f"rows-{index // 3}"
    assert list_kept(entries) == [18, 19]


def test_the_latest_best_and_tagged_snapshots_are_kept_under_any_rules():
    entries = create_entries(20, 1)
    entries[5].tag = "mine"
    entries[9].series = "another"
    assert list_kept(entries) == [0, 5, 9, 19]
    assert list_kept(entries, last=9, hourly=9, daily=9, max_size=1) == [0, 5, 9, 19]
    assert list_kept(entries, last=9, max_size=60) == [0, 5, 9, 17, 18, 19]


def test_timer_snapshots_do_not_evict_an_undo_snapshot():
    entries = create_entries(50, 1)
    entries[7].reason = "before edit"
    assert list_kept(entries, last=2) == [0, 7, 48, 49]


def test_a_clock_jump_prunes_nothing_recent():
    entries = create_entries(6, 3600)
    entries[3].time = 4e9
    entries[4].time = -1e6
    assert list_kept(entries, last=1, hourly=6) == [0, 1, 2, 3, 4, 5]


def test_an_undo_snapshot_is_kept_for_a_day_and_evicted_after_timer_snapshots():
    entries = [
        SnapshotMetadata(f"{i:06}", "before edit" if i % 2 else "timer", time=i * 3600, bytes=10) for i in range(41)
    ]
    assert list_kept(entries) == [*range(17, 40, 2), 40]
    assert list_kept(entries, last=100, max_size=50) == [33, 35, 37, 39, 40]
    assert list_kept(entries, last=100, max_size=1) == [39, 40]


def test_a_requested_snapshot_is_kept_for_a_day_from_its_last_use():
    entries = create_entries(41, 3600)
    entries[10].reason = entries[20].reason = "manual"
    restored_at = {entries[3].id: entries[30].time, entries[4].id: entries[12].time}
    assert list_kept(entries, restored_at=restored_at) == [0, 3, 20, 40]


def test_max_size_evicts_undo_snapshots_before_requested_ones():
    entries = create_entries(10, 1)
    entries[2].reason = entries[3].reason = "manual"
    entries[5].reason = entries[6].reason = "before edit"
    assert list_kept(entries, last=9, max_size=50) == [0, 2, 3, 6, 9]
    assert list_kept(entries, last=9, max_size=1) == [0, 3, 6, 9]
