target_sources(kvrelay_decode_service PRIVATE
               peer_service.cc prefill_estimate.cc roster.cc session_fleet.cc takeover.cc vacate.cc)
