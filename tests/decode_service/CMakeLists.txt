kvrelay_test(sessions SOURCES import_test.cc random_test.cc session_rig.cc sessions_test.cc DEPS kvrelay_cpu kvrelay_sessions)
