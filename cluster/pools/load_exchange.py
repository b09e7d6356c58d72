"""Gateways tell each other what they have on each replica, so that all route by the whole load."""

from cache.load_reports import Board
from cluster.pools.fleet import Fleet


async def exchange_load(fleet: Fleet, board: Board, gateway: str) -> None:
    members = {member.card.id: member for member in fleet.everyone()}
    posts = {}
    try:
        own = {id: (*m.ledger.load, m.ledger.adapters) for id, m in members.items()}
        posts = await board.exchange("routed", gateway, own)
    finally:
        for id, member in members.items():
            told = [post[id] for who, post in posts.items() if who != gateway and id in post]
            member.ledger.elsewhere = sum(t[0] for t in told), sum(t[1] for t in told)
            for _, _, adapters in told:
                member.ledger.note_adapters(adapters)
