"""The gateway, through which invited people reach the broker. Nothing else of ours faces a network.

The broker listens only on loopback, and its token can do anything. Its own permissions could not
keep people apart: it does not check a request's reply subject, and answers there with its own
rights. So each colleague's connection ends here, and the gateway opens another to the broker:

    client --TLS--> protocol --> rules --> limits --> broker
    client <--TLS---------- whole frames <----------- broker

- `server` accepts connections, checks invitations, and carries lines both ways.
- `protocol` parses the few lines that a client may send, and writes each anew from its fields.
- `rules` says what a person may publish and subscribe to, and rebuilds every body. It does no I/O.
- `limits` bounds what a person can leave in the broker: consumers, and stored bytes.

No byte from a client reaches the broker unless it was parsed and written again.
"""
