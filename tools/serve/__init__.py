"""`diffusion-lfm serve`: an HTTP server over the scheduler.

A request's way through the package:

1. `middleware` checks who sent it, and `app` routes it to an `Exchange`, which sees it through to its last byte.
2. One of the `protocols` translates its body to a `request.Request`.
3. `preparation` makes a `Choice` for each of its answers: a sequence for the scheduler, and a reader of its tokens.
4. The `worker` runs the scheduler, and turns each round's tokens into `events`, which the request's `Job` collects.
5. The protocol's `Writer` translates those to a body or a stream.
"""
