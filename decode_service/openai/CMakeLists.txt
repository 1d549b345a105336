target_sources(kvrelay_decode_service PRIVATE
               api.cc call.cc fields.cc messages.cc replies.cc requests.cc)
