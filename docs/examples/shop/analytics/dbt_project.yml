name: tea_shop
profile: tea_shop

models:
  tea_shop:
    +materialized: table
