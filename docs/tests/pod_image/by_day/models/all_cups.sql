select sum(cups) as cups from {{ ref('daily_cups') }}
