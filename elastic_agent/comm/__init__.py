"""Process groups that can be aborted while a peer is silent, and the rendezvous that creates them."""
