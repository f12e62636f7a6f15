version: 2

sources:
  - name: shop
    schema: raw
    tables:
      - name: teas
      - name: buyers
      - name: sales

models:
  - name: priced_sales
    description: Each sale, with its tea, town and price.
    columns:
      - name: sale_id
        data_tests: [unique]
      - name: cents
        description: The price of the bag.
        data_tests: [not_null]
  - name: tea_revenue
    description: What each tea brought in.
    columns:
      - name: tea
        data_tests: [unique, not_null]
