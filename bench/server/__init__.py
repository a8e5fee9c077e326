"""The server: throughput, fairness, sharing and memory."""
