"""Gateways tell each other what they have on each replica, so that all route by the whole load."""

from cache.load_reports import LoadReports
from cluster.pools.fleet import Fleet


async def exchange_load(fleet: Fleet, reports: LoadReports, gateway: str) -> None:
    members = {member.info.id: member for member in fleet.everyone()}
    latest = {}
    try:
        own = {id: (*m.inflight.load, m.inflight.adapters) for id, m in members.items()}
        latest = await reports.exchange("routed", gateway, own)
    finally:
        for id, member in members.items():
            told = [report[id] for who, report in latest.items() if who != gateway and id in report]
            member.inflight.elsewhere = sum(t[0] for t in told), sum(t[1] for t in told)
            for _, _, adapters in told:
                member.inflight.note_adapters(adapters)
