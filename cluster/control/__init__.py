"""The supervisor: reconciling, sizing, autoscaling and the embedded Redis."""
