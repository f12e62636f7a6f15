sources: [{ name: raw, tables: [{ name: pours }] }]
models: [{ name: daily_cups, columns: [{ name: cups, data_tests: [not_null] }] }]
