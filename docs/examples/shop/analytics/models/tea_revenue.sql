select tea, count(*) as bags, sum(cents)::bigint as cents
from {{ ref('priced_sales') }}
group by tea
