select
    sales.id as sale_id,
    teas.name as tea,
    buyers.town,
    sales.grams * teas.cents_per_gram as cents
from {{ source('shop', 'sales') }} as sales
left join {{ source('shop', 'teas') }} as teas on teas.id = sales.tea_id
left join {{ source('shop', 'buyers') }} as buyers on buyers.id = sales.buyer_id
