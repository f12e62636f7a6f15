select id from {{ ref('shares') }}
