kvrelay_library(load SUBFOLDERS planner
  DEPS kvrelay_client kvrelay_flags kvrelay_prompt_plan absl::time CURL::libcurl)
kvrelay_program(kvrelay-load SOURCES main.cc DEPS kvrelay_load)
