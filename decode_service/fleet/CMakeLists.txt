target_sources(kvrelay_decode_service PRIVATE
               bulk_takeover.cc creation.cc loading_peer.cc peer_service.cc prefill_estimate.cc
               reservations.cc membership.cc session_fleet.cc takeover.cc drain.cc)
