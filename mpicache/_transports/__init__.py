"""The ways in which bytes move between ranks. Each name in `_params.kinds.TRANSPORTS` is a module here, whose
`TRANSPORT` implements `base.Transport`. The other modules are what they share."""
