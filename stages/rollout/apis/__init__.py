"""Each API of the endpoint has a module here, which reads a request as an `AgentRequest` and writes its reply."""
