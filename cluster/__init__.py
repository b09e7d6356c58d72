"""The Serve application: gateway, routing, tenants and pools."""
