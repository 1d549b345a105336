kvrelay_library(sessions
  SOURCES kv_file.cc record_label.cc session_export.cc session_import.cc session_record.cc
          session_table.cc sessions.cc spool.cc state_dir.cc state_folder.cc
          token_text.cc transcript.cc transcript_cut.cc
  DEPS kvrelay_engine kvrelay_state)
