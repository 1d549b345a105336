kvrelay_test(migration DEPS kvrelay_migration)
