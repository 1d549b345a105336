target_sources(kvrelay_decode_service PRIVATE
               api.cc call.cc choice_json.cc fields.cc lazy_text.cc messages.cc replies.cc
               requests.cc)
